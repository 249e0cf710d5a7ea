"""A mounted Secret, laid out and updated as a kubelet does it."""

import shutil
import tempfile
from pathlib import Path


def write_secret_folder(folder, files):
    """Put the files in a new folder, and then switch to them all at once by the link `..data`."""
    link = folder / "..data"
    former = link.resolve() if link.exists() else None
    version = Path(tempfile.mkdtemp(prefix="..", dir=folder))
    for name, content in files.items():
        (version / name).write_bytes(content)
    (next_link := folder / "..data_tmp").symlink_to(version.name)
    next_link.replace(link)
    shown = {path.name for path in folder.iterdir() if not path.name.startswith("..")}
    for name in files.keys() - shown:
        (folder / name).symlink_to(f"..data/{name}")
    for name in shown - files.keys():
        (folder / name).unlink()
    if former:
        shutil.rmtree(former)
