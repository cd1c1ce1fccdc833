"""Object stores: S3, Google Cloud Storage and Azure, through `pyarrow.fs`."""

# Its text is in --encoding too.
from r2stream_connectors.files import FileOptions as FileOptions
