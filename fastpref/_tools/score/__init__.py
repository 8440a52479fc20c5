"""`fastpref score` and `evaluate`: the model that scores, the run over a data set, and what each writes."""
