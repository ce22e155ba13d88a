"""An estimator's fit: one ``Spec`` goes in, candidates are compared, and one ``Fit`` comes out."""
