// A loop over an array in registers, which only constants can index.
#pragma once

#define PO_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
