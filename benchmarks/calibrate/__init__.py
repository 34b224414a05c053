"""Calibrates a cost model: `measure` times schedules of random problems on a GPU, and `fit` fits its rates to that."""
