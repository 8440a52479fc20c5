"""`fastpref score`: the model that scores, the journal that lets a run resume, and the file that it writes."""
