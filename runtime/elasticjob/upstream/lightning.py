"""The private names of Lightning's Trainer."""

from elasticjob.upstream.support import Library

LIBRARY = Library("lightning", "2.4", "2.6")
