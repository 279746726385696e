"""The methods of three papers. Training them needs the `papers` extra; scoring does not."""
