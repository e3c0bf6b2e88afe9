# Any --env whose steps are expensive: many updates for each, on larger networks.
run: {defaults: sample-efficient}
