import numpy as np
import pytest
import safetensors.numpy

from benchmarks.runs import eventually
from repertory import InputError, load_policy
from repertory.backends.clock import SystemClock
from repertory.store import archive
from repertory.store.checkpoints import latest_checkpoint, read_checkpoint
from repertory.store.journal import read_journal
from tests.fuzzing import mutations
from tests.system.support import ROOT

STORED = ROOT / "tests" / "compatibility" / "838c2bc" / "sac"


@pytest.mark.parametrize(
    ("pattern", "read"),
    [
        ("policy.safetensors", lambda path: load_policy(path).stored.weights.arrays),
        ("checkpoints/*.safetensors", lambda path: read_checkpoint(path).learner),
    ],
)
def test_a_damaged_file_is_a_clean_error_or_reads_the_same(tmp_path, pattern, read):
    original, path, refused = next(STORED.glob(pattern)), tmp_path / "file", 0
    expected = read(original)
    for data in mutations(original.read_bytes(), 1000):
        path.write_bytes(data)
        try:
            arrays = read(path)
        except InputError:
            refused += 1
        else:  # The change was to padding.
            assert all(np.array_equal(arrays[name], expected[name]) for name in expected)
    assert refused > 950


def test_other_files_are_told_apart(tmp_path):
    path = tmp_path / "file"
    safetensors.numpy.save_file({"weight": np.zeros(1)}, path)
    with pytest.raises(InputError, match="not Repertory's"):
        load_policy(path)
    with pytest.raises(InputError, match="holds a checkpoint, not a policy"):
        load_policy(next(STORED.glob("checkpoints/*.safetensors")))
    archive.write_archive(path, "policy", {"env": 3}, {"weight": np.zeros(1)})
    with pytest.raises(InputError, match="damaged"):
        load_policy(path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(archive.FORMATS, "policy", 3)
        archive.write_archive(path, "policy", {}, {"weight": np.zeros(1)})
    with pytest.raises(InputError, match="format 3: it needs a newer Repertory"):
        load_policy(path)


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over(tmp_path):
    (tmp_path / "00000001.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match="every checkpoint"):
        latest_checkpoint(tmp_path)


def test_the_journal_leaves_out_cut_lines_and_steps_that_were_lost(tmp_path):
    lines = ['{"wall_s": 1}', '{"wall_s": 5}', '{"wall_', '{"wall_s": 3}']
    (tmp_path / "journal").write_text("\n".join(lines))
    assert read_journal(tmp_path / "journal") == [{"wall_s": 1}, {"wall_s": 3}]


def test_a_queue_reports_a_failed_job_and_goes_on():
    jobs, done = SystemClock().jobs(), []
    jobs.submit("a", lambda: 1 / 0)
    jobs.submit("b", lambda: done.append(True))
    eventually(lambda: jobs.is_idle, 10)
    with pytest.raises(ZeroDivisionError):
        jobs.check()
    assert done == [True]
