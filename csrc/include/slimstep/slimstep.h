// Memory-efficient optimizers for LibTorch.
#pragma once

#include <slimstep/adamw.h>
#include <slimstep/adaptive_sampler.h>
#include <slimstep/apollo.h>
#include <slimstep/galore.h>
#include <slimstep/int8_linear.h>
#include <slimstep/param_groups.h>
#include <slimstep/scs_adamw.h>
#include <slimstep/slim.h>
