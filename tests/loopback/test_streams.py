"""Hugging Face's `datasets` in streaming mode. Importing it is too slow for the quick tier."""

import json

import datasets
import pytest
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader

from elasticjob.training.data import cursor_for
from elasticjob.training.data.cursor import Reader
from elasticjob.training.group.process_group import ProcessGroup
from tests.support.cursors import SAMPLES, one_epoch


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["plain", "split", "shuffled"])
def test_a_streaming_dataset_loses_and_repeats_no_sample(tmp_path, kind, seed):
    files = [tmp_path / f"{part}.jsonl" for part in range(4)]
    for part, file in enumerate(files):
        file.write_text("".join(json.dumps({"n": n}) + "\n" for n in range(part, SAMPLES, 4)))

    def make(rank, world):
        stream = datasets.IterableDataset.from_json(list(map(str, files)), cache_dir=str(tmp_path))
        stream = stream.map(lambda row: row)
        stream = stream.shuffle(seed, buffer_size=10) if kind == "shuffled" else stream
        return DataLoader(split_dataset_by_node(stream, rank, world) if kind == "split" else stream, 3)

    used, link = one_epoch(make, seed)
    assert sorted(used.elements()) == list(range(SAMPLES))
    assert "DataNotResumable" not in {note.reason for note in link.state.notes}


def test_a_split_stream_is_divided_although_a_random_map_makes_the_ranks_batches_differ():
    class DifferentRanks(ProcessGroup):
        def gather(self, *numbers):
            return [[rank] for rank in range(self.world_size)]

    def numbers(rank):
        stream = datasets.Dataset.from_dict({"n": range(12)}).to_iterable_dataset(num_shards=2)
        cursor = cursor_for(DataLoader(split_dataset_by_node(stream, rank, 2), 3))
        return [
            n for batch in cursor.open(None, Reader(DifferentRanks(rank, 2), print, False)) for n in batch["n"].tolist()
        ]

    assert sorted(numbers(0) + numbers(1)) == list(range(12))
