"""``compress`` is never scored on a copy of an image that it fits or trains on."""

from recipemgr.tasks.images.listing import Listed
from recipemgr.tasks.images.opening import distinct


def test_one_copy_of_each_file_is_kept(tmp_path):
    (file := tmp_path / "a (copy).png").write_bytes(b"a")
    train = Listed([b"a", str(file), b"b"], [0, 0, 1])
    assert distinct(train, Listed([b"b", b"c"], [1, 2])) == (([b"a", b"b"], [0, 1]), ([b"c"], [2]))
    assert distinct(train, Listed([str(file)]))[1] is None
