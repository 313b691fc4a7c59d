"""Record steps that recode, sample, perturb or synthesise records, so that a public-use file can be released."""
