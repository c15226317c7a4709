from x2hdr_lib.pictures import camera, photo

READERS = {"raw": camera.read, "ldr": photo.read}
