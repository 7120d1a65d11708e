"""The part of the library that is imported only when one of its names is first asked for."""

# ruff: noqa: F401 (the package looks its public names up here, and importing registers the rest)

from tdsl.lang.numpy import (
    assembling,
    complex_math,
    factorizations,
    foreign,
    fourier,
    polynomials,
    representation,
    segments,
    strides,
)
from tdsl.lang.numpy.compaction import argwhere, flatnonzero, nonzero
from tdsl.lang.numpy.histograms import histogram, histogram2d, histogramdd
from tdsl.lang.numpy.namespace import broadcast_shapes, from_dlpack
from tdsl.lang.numpy.ordering import argpartition, argsort, lexsort, partition, sort, top_k
from tdsl.lang.numpy.quantiles import (
    median,
    nanmedian,
    nanpercentile,
    nanquantile,
    percentile,
    quantile,
)
from tdsl.lang.numpy.sets import unique, unique_all, unique_counts, unique_inverse, unique_values
