"""Offers users' Ops to the tests of every Op. kernel_op/ has the tests that are only theirs."""

from tests.support.family import family
from tests.support.user_ops import Norm, norm

FAMILIES = [family("user", Norm(), norm, (2, 3, 4))]
LARGE = {"user": (Norm(), (3000, 300))}
