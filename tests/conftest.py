import gc
import signal

# A shell's background job inherits SIGINT as ignored, so the tests that send SIGINT would never finish.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Imports and Numba's compiler allocate millions of objects, so collect as rarely as the `qrl-fed` command does.
gc.set_threshold(100_000, 100)
