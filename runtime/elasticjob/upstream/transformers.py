"""The private names of Hugging Face's Trainer."""

from elasticjob.upstream.support import Library

LIBRARY = Library("transformers", "4.57", "5.27")
