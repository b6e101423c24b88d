"""The checks that all formats with a file for each rank share."""

import os

import pytest

from streamconv.core.checksums import Checksum, Checksums
from streamconv.core.dtypes import F32
from streamconv.core.tensors import Stored, dense
from streamconv.errors import SourceError
from streamconv.formats.distributed.rank_set import Rank, RankSet, replicas_equal
from streamconv.storage.local import LocalFile, LocalPlace
from tests.support.plain import refusal, write

FOLDER = LocalPlace("in")


def name_of(rank):
    return f"rank{rank}"


def save(*steps):
    for rank, step in enumerate(steps):
        write(f"in/{name_of(rank)}", str(step).encode())


def read_rank(place):
    file = place.open()
    checksums = Checksums([Checksum(file, 0, file.size, 0, "step")])
    identity = {"step": float(file.read(0, file.size))}
    number = int(place.name[-1])
    return Rank(place=place, file=file, identity=identity, content=number, checksums=checksums, memory=10 - number)


@pytest.mark.parametrize("step", [7, "nan"])
def test_ranks_come_in_order_and_their_files_are_collected(step):
    save(step, step, step)
    ranks = RankSet.find(FOLDER, 3, name_of, FOLDER.names())
    assert list(ranks.read(read_rank)) == [0, 1, 2]
    assert [os.path.basename(file.label) for file in ranks.files] == ["rank0", "rank1", "rank2"]
    assert [checksum.file for checksum in ranks.checksums] == ranks.files
    assert ranks.memory == 10


@pytest.mark.parametrize("can_list", [True, False])
def test_every_missing_rank_is_named(can_list):
    save(7, 7, 7)
    os.remove("in/rank1")
    with refusal(SourceError, "missing", "4", "rank1", "rank3"):
        RankSet.find(FOLDER, 4, name_of, FOLDER.names() if can_list else [])


def test_a_ranks_folder_without_its_file_is_missing():
    write("in/rank0/model.pt", b"")
    write("in/rank1/optimizer.pt", b"")
    with refusal(SourceError, "missing", "2", "rank1"):
        RankSet.find(FOLDER, 2, name_of, FOLDER.names(), inner_file="model.pt")


def test_a_rank_too_many_is_refused():
    save(7, 7, 7)
    with refusal(SourceError, "2 ranks", "rank2"):
        RankSet.find(FOLDER, 2, name_of, FOLDER.names())


def test_a_rank_of_another_step_is_refused():
    save(7, 7, 6)
    with refusal(SourceError, "rank2", "step", "6.0", "7.0", "rank0"):
        list(RankSet.find(FOLDER, 3, name_of).read(read_rank))


def test_a_rank_that_is_already_parsed_is_the_reference_and_is_not_parsed_again():
    save(7, 7)
    ranks = RankSet.find(FOLDER, 2, name_of)
    named = read_rank(ranks.places[1])
    write("in/rank1", b"damaged")
    assert list(ranks.read(read_rank, named)) == [0, 1]
    write("in/rank0", b"6")
    with refusal(SourceError, "rank0", "step", "rank1"):
        list(ranks.read(read_rank, named))


def test_each_replica_but_the_original_gets_a_check():
    file = LocalFile(str(write("in", bytes(24))))
    original, *replicas = (dense(file, offset, F32, (2,)) for offset in (0, 8, 16))
    checks = replicas_equal("w", original, [original, *replicas])
    pairs = [(check.tensor.parts[0].tensor, check.other.parts[0].tensor) for check in checks]
    assert pairs == [(replica, original) for replica in replicas]
    assert replicas_equal("w", Stored(F32, (0,), ()), [Stored(F32, (0,), ())]) == []
