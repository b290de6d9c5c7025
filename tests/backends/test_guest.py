"""Importing the package changes nothing for a function that holds none of our Ops."""

from tests.support.processes import script


def test_other_functions_are_compiled_by_numba_as_before(tmp_path):
    other = """
        import numpy as np, pytensor, pytensor.tensor as pt
        from numba.core.compiler import Compiler
        x = pt.matrix()
        y = pytensor.scan(lambda row: pt.exp(row).sum(), x, return_updates=False)
        function = pytensor.function([x], y, mode="NUMBA")
        function(np.ones((2, 2)))
        compiled = function.vm.jit_fn
        print(compiled._compiler.pipeline_class is Compiler, len(compiled.stats.cache_hits))
    """
    ours = """
        import numpy as np, pytensor.tensor as pt, pytensor_ops as po
        x = pt.matrix()
        po.lrn(x).eval({x: np.ones((2, 2))}, mode="NUMBA")
    """
    own = {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
    # The second process never imports us, and finds the first one's code under the same key.
    assert [script(ours + other, **own), script(other, **own)] == ["True 0\n", "True 1\n"]


def test_importing_replaces_nothing_of_pytensor_or_numba():
    source = """
        import pytensor.link.jax.dispatch as jax, pytensor.link.numba.dispatch as numba
        from numba.core.lowering import Lower
        from pytensor.link import basic
        from pytensor.link.numba.linker import NumbaLinker

        def state():
            registries = jax.jax_funcify.registry, numba.numba_funcify.registry
            return list(map(dict, [vars(Lower), vars(NumbaLinker), vars(basic), *registries]))

        before = state()
        import pytensor_ops
        pairs = list(zip(before, state()))
        print([key for old, new in pairs for key in old if new[key] is not old[key]])
        added = [key for old, new in pairs for key in new if key not in old]
        print({key.__module__.partition(".")[0] for key in added})
    """
    assert script(source).splitlines() == ["[]", "{'pytensor_ops'}"]


def test_a_broken_bridge_is_reported_and_harms_no_other_graph():
    source = """
        import logging, sys
        import pytensor.tensor as pt, pytensor_ops
        logging.getLogger("pytensor_ops").addHandler(logging.StreamHandler(sys.stdout))
        sys.modules["pytensor_ops.backends.jax"] = None
        x = pt.vector()
        print((2 * x).eval({x: [1.5]}, mode="JAX"))
    """
    lines = script(source).splitlines()
    assert "cannot load its bridge to jax" in lines[0] and lines[-1] == "[3.]"
