# Takes 300 MiB, or fails, in the way that its first argument names.
held <- switch(commandArgs(trailingOnly = TRUE)[1],
  "main" = raw(300 * 2^20),
  "too-long" = numeric(1e18),
  "carried-on" = {
    try(raw(300 * 2^20))
    stop("record 7")
  }
)
cat("finished\n")
