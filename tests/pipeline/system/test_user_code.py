"""Loading a user's file in a process whose other threads import."""

import gc
import sys

from rollq.pipeline.system.user_code import load_object


def test_a_module_that_appears_meanwhile_does_not_break_the_load(tmp_path):
    """A collection can hand over to another thread, for which the callback stands in."""
    (tmp_path / "loaded_meanwhile.py").write_text("VALUE = 1")
    added = []

    def add_module(phase, _info):
        if phase == "start" and len(added) < 1000:
            added.append(f"imported_meanwhile_{len(added)}")
            sys.modules[added[-1]] = sys

    thresholds = gc.get_threshold()
    gc.callbacks.append(add_module)
    gc.set_threshold(10)
    try:
        assert load_object("loaded_meanwhile.py:VALUE", tmp_path) == 1
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(add_module)
        for name in added:
            del sys.modules[name]
