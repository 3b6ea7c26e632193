import io
import zipfile

from scene import play


def main():
    with zipfile.ZipFile(io.BytesIO(), "w") as archive:
        archive.writestr("//images/cat.txt", "miaow")
        list(zipfile.Path(archive).iterdir())


play(main)
