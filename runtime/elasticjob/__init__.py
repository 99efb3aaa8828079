"""The part of ElasticJob that runs in users' pods. It needs only the standard library and torch."""

__version__ = "0.1.0"
