"""--average and --average-last: `agreement` checks that the sources are one model, and `mean` averages them."""
