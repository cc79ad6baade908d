"""Reading a checkpoint runs nothing in it. The pickles here would only make a folder."""

import dataclasses
import json
import os
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
import toy

import common
from _common.disk import checksum
from _common.run.checkpoints import _load_tensors, _Reader, save_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:Detected an existing checkpoint")


@dataclasses.dataclass
class MakesFolder:
    path: str

    def __reduce__(self):
        return os.mkdir, (self.path,)


def in_the_index(folder, payload):
    (folder / ".metadata").write_bytes(pickle.dumps(payload))


def in_a_tensors_place(folder, payload):
    torch.save(payload, folder / "other.distcp")
    index = pickle.loads((folder / ".metadata").read_bytes())
    for place in index.storage_data.values():
        place.relative_path, place.offset, place.length = "other.distcp", 0, (folder / "other.distcp").stat().st_size
    in_the_index(folder, index)


def as_an_entry(folder, payload):
    dcp.save({"weight": payload}, checkpoint_id=folder)


@pytest.mark.parametrize("plant", [in_the_index, in_a_tensors_place, as_an_entry])
def test_a_pickle_is_refused_though_its_checksums_match(tmp_path, plant):
    out = toy.train(tmp_path / "run", kill_in=2)
    folder = out / "checkpoints/step-1"
    plant(folder, MakesFolder(str(tmp_path / "ran")))
    record = json.loads((folder / "step.json").read_text())
    record["checksums"] = {name: checksum(folder / name) for name in record["checksums"]}
    (folder / "step.json").write_text(json.dumps(record))
    with pytest.raises(common.Mistake, match="can't resume from .*(was not run|no tensor called weight)"):
        toy.train(out)
    assert not (tmp_path / "ran").exists()


def test_tensors_of_every_kind_come_back_and_torch_reads_them_too(tmp_path):
    kinds = [torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool]
    tensors = {str(kind): torch.arange(6).view(2, 3).T.to(kind) for kind in kinds}
    tensors |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3)}
    save_tensors(tensors, tmp_path)
    ours, torchs = ({name: torch.zeros_like(tensor) for name, tensor in tensors.items()} for _ in range(2))
    _load_tensors(ours, _Reader(tmp_path))
    dcp.load(torchs, checkpoint_id=tmp_path)
    torch.testing.assert_close([ours, torchs], [tensors, tensors], rtol=0, atol=0)
