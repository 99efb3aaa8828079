import time


def wait_for(condition, what=None, seconds=90):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            code = getattr(condition, "__code__", None)
            raise TimeoutError(f"waited {seconds} s for {what or (code and f'line {code.co_firstlineno}')}")
        time.sleep(0.1)
    return value
