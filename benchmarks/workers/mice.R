# Impute each data matrix in a directory: `Rscript mice.R DIRECTORY COLUMNS DRAWS METHOD`.
# NAME.in holds doubles row by row, NaN where missing. NAME.out gets each completed matrix in turn.
arguments <- commandArgs(trailingOnly = TRUE)
set.seed(0)
for (path in list.files(arguments[1], "in$", full.names = TRUE)) {
  values <- readBin(path, "double", file.size(path) / 8)
  x <- matrix(replace(values, is.nan(values), NA), ncol = as.integer(arguments[2]), byrow = TRUE)
  fit <- mice::mice(x, m = as.integer(arguments[3]), method = arguments[4], printFlag = FALSE)
  writeBin(c(t(mice::complete(fit, "long")[paste0("V", seq_len(ncol(x)))])), sub("in$", "out", path))
}
