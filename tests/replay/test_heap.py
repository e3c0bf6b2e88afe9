import platform
import subprocess
import sys

import pytest

PROGRAM = """
import resource, sys
from repertory.protos.support.interpreter import keep_freed_memory

if sys.argv[1] == "keep":
    keep_freed_memory()
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for _ in range(100):
    copies = [b"x" * 700_000 for _ in range(4)]
    del copies
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes glibc's allocator")
def test_copies_of_large_messages_reuse_their_pages():
    kept, returned = (
        int(subprocess.check_output([sys.executable, "-c", PROGRAM, mode], timeout=60))
        for mode in ("keep", "return")
    )
    assert kept * 10 < returned
