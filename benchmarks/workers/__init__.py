"""Programs that the harness starts, each in a process of its own. Only those named `*_ours` may import Tutelage."""
