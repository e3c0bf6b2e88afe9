# Any --env whose steps are dear: many updates for each, on larger networks.
run: {defaults: sample-efficient}
