# Adds the module, its Lua library and the origin-limit command to an image of nginx or OpenResty:
#
#   docker build -t origin-limit .
#   docker build -t origin-limit --build-arg BASE=nginx:mainline-alpine .
#   docker build -t origin-limit --build-arg BASE=openresty/openresty:bookworm .
ARG BASE=nginx:stable

FROM ${BASE} AS build
USER root
WORKDIR /origin_limit
# Installs Rust 1.100 or later in a layer that stays cached when the source changes.
COPY ci ci
COPY Cargo.toml .
RUN ci/bootstrap.sh
COPY . .
RUN ci/image-files.sh /added

FROM ${BASE}
COPY --from=build /added/ /
RUN nginx -t
