"""`ra.compare`: the metrics of `relalign.metrics`, with intervals and p-values that suit time series.

`compare.py` runs these steps in turn, and is the place to start reading.

    options, roster            what was asked for: the metrics, and which spaces meet which
    inputs, row_order, groups  from arrays and files to rows that are the same samples, in time order
    carriers                   whether a few columns or rows carry a score
    prepared                   the spaces, centred once for all their pairs
    evaluators/                each metric on many subsets and orders of the rows
    intervals                  from scores without each fold of rows to a 95% interval
    nulls                      from scores of reordered rows to a p-value
    validity                   signs that the data break the assumptions of the null
    notes                      what was done, in words
    result, heatmaps, tables   what the user gets, and how it is shown

Words used throughout:

    space    an (N, k) array with a row for each sample
    model    a name that the user gave, which stands for one space or for several seeds
    pair     two spaces that are scored against each other
    within   between the seeds of one model
    fold     about a tenth of the rows: whole trajectories, or a block of one series
    subset   a mask over the rows: all of them, or all but one fold
"""
