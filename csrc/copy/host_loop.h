// The copy loop for host memory. Any thread may run it.
#pragma once

#include "planning/plan.h"

namespace kvferry {

void run_copy(const Copy& copy);

}  // namespace kvferry
