# Fit each data matrix in a directory: `Rscript princurve.R DIRECTORY COLUMNS APPROX_POINTS`.
# NAME.in holds doubles row by row. NAME.out gets the seconds, then each row's arc length and point.
arguments <- commandArgs(trailingOnly = TRUE)
points <- if (arguments[3] == "0") FALSE else as.integer(arguments[3])
invisible(princurve::principal_curve(matrix(rnorm(60), 30)))
for (path in list.files(arguments[1], "in$", full.names = TRUE)) {
  values <- readBin(path, "double", file.size(path) / 8)
  x <- matrix(values, ncol = as.integer(arguments[2]), byrow = TRUE)
  seconds <- system.time(fit <- princurve::principal_curve(x, approx_points = points))[[3]]
  writeBin(c(seconds, t(cbind(fit$lambda, fit$s))), sub("in$", "out", path))
}
