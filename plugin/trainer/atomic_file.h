/* Replacing a file so that a failure or a loss of power leaves the old one or the new one, whole.
 */
#pragma once

#include <stdio.h>

#include "runtime.h"

typedef OrtStatus* (*Writer)(FILE* file, const void* contents);

/* A new file is private to its owner. One that replaces another keeps that one's permissions. */
OrtStatus* write_atomically(const char* path, Writer writer, const void* contents);
