"""The outer layer: watches, the cache, connections to coordinators, and every write."""
