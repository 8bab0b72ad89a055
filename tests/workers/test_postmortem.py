from opcheck.journal import JournalEntry
from opcheck.workers.postmortem import Termination, describe_termination

CRASH_DUMP = """\
Fatal Python error: Segmentation fault

Current thread 0x01 [kernel] (most recent call first):
  <no Python frame>

Thread 0x02 [python] (most recent call first):
  File "<string>", line 3 in wait

Current thread's C stack trace (most recent call first):
  Binary file "/usr/lib/libpython3.15.so.1.0", at _Py_DumpStack+0x4d [0x7f01]
  Binary file "/lib/libc.so.6", at +0x3c050 [0x7f02]
  Binary file "/project/libcube.so", at CubeBwd+0x1a [0x7f03]
"""


def test_evidence_has_the_main_thread_and_the_native_frames():
    finding = describe_termination(Termination(exit_code=-11), JournalEntry("backward", 0.0), CRASH_DUMP)
    assert finding.evidence == ["at <string>:3, in wait", "native: libcube.so, at CubeBwd+0x1a"]
