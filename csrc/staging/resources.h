// What all the links of one rank share. It outlives them.
#pragma once

#include "protocol/environment.h"
#include "staging/checksums.h"

namespace kvferry {

struct Resources {
    Environment& environment;
    const Layout& layout;
    MoverPtr copier;
    Checksums checksums;
    double timeout_s;
};

}  // namespace kvferry
