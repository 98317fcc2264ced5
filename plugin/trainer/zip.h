/* The constants of the ZIP format, which an .npz file has.
 *
 * An archive is a header, a name, extra fields and the contents for each file, then a directory of
 * them all, then an end record. ZIP64 is the extension that holds sizes of 4 GiB and more. */
#pragma once

enum {
  FILE_SIGNATURE = 0x04034b50,
  DIRECTORY_SIGNATURE = 0x02014b50,
  ZIP64_END_SIGNATURE = 0x06064b50,
  ZIP64_LOCATOR_SIGNATURE = 0x07064b50,
  END_SIGNATURE = 0x06054b50,
  ZIP64_FIELD = 1,
  MAX_NAME = 4096,
};

#define NPY_SUFFIX ".npy"
enum { SUFFIX_LENGTH = sizeof NPY_SUFFIX - 1 };
