"""Connections that delay messages, and lose those in flight when they break."""

import collections


class Connection:
    def __init__(self, world, client, coordinator):
        self.world, self.client, self.coordinator = world, client, coordinator
        self.closed = False
        self.last_sent = None
        self.heard_at = world.now
        self._queues = {"up": collections.deque(), "down": collections.deque()}

    @property
    def is_passable(self):
        return self.client.island == self.coordinator.island

    def send(self, direction, message):
        delay = self.world.random.choice((0, 0, 0, 0.3, 0.8)) if self.world.stormy else 0
        self._queues[direction].append((self.world.now + delay, message))

    def receive(self, direction):
        queue = self._queues[direction]
        while queue and queue[0][0] <= self.world.now and self.is_passable and not self.closed:
            yield queue.popleft()[1]

    def is_lost(self, timeout):
        """As its client sees it."""
        if self.is_passable and self.coordinator.is_awake and not self.closed:
            self.heard_at = self.world.now
        return (self.closed and self.is_passable) or self.world.now - self.heard_at > timeout
