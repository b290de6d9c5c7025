"""Makes `log(softmax(x))` stable, and its gradient too."""

from pytensor.compile import optdb
from pytensor.graph.rewriting.basic import in2out

from pytensor_ops.rewrites.softmax.gradient import po_log_softmax_gradient
from pytensor_ops.rewrites.softmax.logarithm import po_log_softmax

# Both are among the stabilising rewrites. They also run here, before PyTensor's canonical forms
# can merge the division by a probability with other divisions.
_early = in2out(po_log_softmax, po_log_softmax_gradient)
optdb.register("po_stable_softmax", _early, "fast_run", position=0.7)
