import struct
import sys
from types import SimpleNamespace

import pytest

import fastconv as fc
from tests.training.helpers import ActionCallback, make_blobs, make_mlp

event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")


def read_scalars(directory):
    """{tag: {step: value}}. A TFRecord is an 8-byte length, a checksum, the data and another checksum."""
    scalars = {}
    for path in directory.glob("events.out.tfevents.*"):
        data = path.read_bytes()
        while data:
            (length,) = struct.unpack_from("<Q", data)
            event = event_pb2.Event.FromString(data[12 : 12 + length])
            for value in event.summary.value:
                scalars.setdefault(value.tag, {})[event.step] = value.simple_value
            data = data[16 + length :]
    return scalars


def test_events_match_the_history_across_a_resume(tmp_path):
    directory = tmp_path / "logs" / "run"
    board = fc.TensorBoard(directory)
    settings = dict(epochs=3, validation_split=0.2, checkpoint=tmp_path / "c")

    def check_and_interrupt(run):
        assert list(read_scalars(directory)["loss"]) == [1]  # flushed while the run goes on
        run.interrupt()

    model = make_mlp()
    model.fit(*make_blobs(), **settings, callbacks=[board, ActionCallback(check_and_interrupt, 1)])
    columns = model.fit(*make_blobs(), **settings, callbacks=[board], resume=True).history
    epochs = columns.pop("epoch")
    expected = {name: pytest.approx(dict(zip(epochs, values, strict=True))) for name, values in columns.items()}
    assert read_scalars(directory) == expected


def test_other_ranks_write_nothing(tmp_path):
    board = fc.TensorBoard(tmp_path / "logs")
    run = SimpleNamespace(rank=1, epoch=1)
    board.on_train_begin(run)
    board.on_epoch_end(run, {"loss": 1.0})
    board.on_train_end(run)
    assert not list(tmp_path.iterdir())


def test_unwritable_directory_is_reported(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(fc.FastconvError, match="cannot write to log_dir=.*file"):
        make_mlp().fit(*make_blobs(), callbacks=[fc.TensorBoard(tmp_path / "file")])


def test_missing_package_gets_an_install_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX.event_file_writer", None)
    with pytest.raises(fc.FastconvError, match=r'pip install ".\[tensorboard\]"'):
        fc.TensorBoard()
