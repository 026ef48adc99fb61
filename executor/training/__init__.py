"""`pipeloom run`: trains, evaluates or rehearses a plan.

`resolver` turns the options into a `RunConfig`, `launcher` starts the ranks, each rank runs the
`loop` over a `Trainer`, and `summary` compares the ranks' `Outcome` with the prediction.
"""
