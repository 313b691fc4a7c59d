"""Reading and writing CSV, Parquet, workbooks and statistical files, with row locations for errors."""
