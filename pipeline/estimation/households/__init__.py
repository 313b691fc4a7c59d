"""Makes the estimates of persons and of households agree, by assigning the estimated persons to households."""
