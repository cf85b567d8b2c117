import subprocess
import sys

import pytest

SCATTERED = '''
import ctypes, mmap
from jaxplan.control.native import jit

code = jit.compiled("""
@table = private constant [2 x i64] [i64 7, i64 42]
define i64 @entry(i64 %i) {
%at = getelementptr i64, ptr @table, i64 %i
%x = load i64, ptr %at
ret i64 %x
}""", jit.host())
jit.load(code, ["entry"], {})

libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_ssize_t

def reserve(size):
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address = libc.mmap(None, ctypes.c_size_t(size), 0, flags, -1, ctypes.c_long(0))
    assert address != -1
    return address

# Leave one free page above a gap of 5 GB, so that the page after it is mapped below the gap.
gap = reserve(5 << 30)
pages = [reserve(mmap.PAGESIZE)]
while pages[-1] > gap:
    pages.append(reserve(mmap.PAGESIZE))
libc.munmap(ctypes.c_void_p(pages[0]), ctypes.c_size_t(mmap.PAGESIZE))

[entry] = jit.load(code, ["entry"], {})
print(ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(entry)(1))
'''


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on the order in which Linux maps")
def test_code_finds_its_constants_when_free_pages_are_gigabytes_apart():
    done = subprocess.run([sys.executable, "-c", SCATTERED], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "42\n"), done.stderr
