#include "checksum.h"

uint32_t checksum(uint32_t earlier, const void* bytes, size_t size) {
  uint32_t table[256];
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t rest = byte;
    for (int bit = 0; bit < 8; ++bit) rest = (rest >> 1) ^ (rest & 1 ? 0xedb88320 : 0);
    table[byte] = rest;
  }
  const uint8_t* const data = bytes;
  uint32_t crc = ~earlier;
  for (size_t i = 0; i < size; ++i) crc = (crc >> 8) ^ table[(crc ^ data[i]) & 255];
  return ~crc;
}
