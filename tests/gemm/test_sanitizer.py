"""The emulated quantizers, batches and groups under AddressSanitizer."""

from tests.embedding.test_sanitizer import sanitized


def test_kernels_stay_within_their_arrays():
    files = ["tests/gemm/test_stacks.py", "tests/quantizer"]
    chosen = "emulator and (batches or any_size or bad_sizes or odd_sizes or long_rows)"
    chosen += " or gfx942 and (batches or bad_sizes or any_size and block)"
    done = sanitized("-m", "pytest", "-q", "-s", *files, "-k", chosen)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
