"""Compiled functions on the workers of a cluster on this machine."""

import pytest

from tests.support.processes import python, script

pytestmark = pytest.mark.once


def test_the_example_agrees_with_one_call():
    assert float(python("examples/dask_tiles.py", 700, 256).split()[-1]) < 1e-5


def test_workers_give_the_same_bits():
    output = script("""
        import os
        import numpy as np
        from dask.distributed import Client, LocalCluster
        from tests.fixtures.record import function

        options = dict(n_workers=1, host="127.0.0.1", dashboard_address=None)
        with LocalCluster(**options) as cluster, Client(cluster) as client:
            print(client.submit(os.getpid).result() != os.getpid())
            for compiled, values in map(function, ["NUMBA", "CVM"]):
                there = client.submit(compiled, *values).result()
                np.testing.assert_equal(there, compiled(*values))
                print(len(there))
    """)
    assert output.split() == ["True", "6", "6"]
