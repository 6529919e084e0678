// Runs a block: sends each child its rows, starts them all, waits, and combines what they return.
#pragma once

#include "overlay/block.h"

namespace hybrid {

// `here` is the domain whose thread makes the call, if one does.
void dispatch(const Block& block, const Domain* here);

}  // namespace hybrid
