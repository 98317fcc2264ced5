/* CRC-32, as in ZIP files and zlib. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* `earlier` is the checksum of the bytes before these, or 0. */
uint32_t checksum(uint32_t earlier, const void* bytes, size_t size);
