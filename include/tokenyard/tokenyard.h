// This includes the whole C++ API. docs/cpp.md has the rules that all of it shares.
#pragma once

#include "tokenyard/activation.h"
#include "tokenyard/build_info.h"
#include "tokenyard/cache.h"
#include "tokenyard/decode.h"
#include "tokenyard/device.h"
#include "tokenyard/experts.h"
#include "tokenyard/fp8.h"
#include "tokenyard/lora.h"
#include "tokenyard/matrix.h"
#include "tokenyard/movement.h"
#include "tokenyard/plan.h"
#include "tokenyard/quantized.h"
#include "tokenyard/route.h"
