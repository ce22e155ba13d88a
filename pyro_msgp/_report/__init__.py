"""What a fit gives its user: the ``Result``, its ArviZ data, its findings and its summaries."""
