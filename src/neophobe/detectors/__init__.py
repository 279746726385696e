"""What turns frames and samples into scores. Detectors know no file format."""
